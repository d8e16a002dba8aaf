from eqsat_fx.cli import main

main()
