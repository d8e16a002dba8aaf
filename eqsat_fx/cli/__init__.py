"""The `eqsat-fx` command. torch is imported only once a command needs it, so that help is quick."""

from eqsat_fx.cli.app import app


def main() -> None:
    app(prog_name="eqsat-fx")
