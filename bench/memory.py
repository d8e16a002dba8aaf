"""Peak memory of a training step through a causal transformer block, as the sequence grows."""

import argparse

from bench.isolated import peak_memory
from bench.peers import PEERS
from bench.results import markdown


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    peers = [name for name, peer in PEERS.items() if not peer.frozen]
    parser.add_argument("--lengths", nargs="+", type=int, default=[1024, 2048, 4096])
    parser.add_argument("--peers", nargs="+", default=["inductor", "eqsat"], choices=peers)
    args = parser.parse_args()
    rows, inductor = [], {}
    for name in sorted(args.peers, key=lambda name: name != "inductor"):
        for length in args.lengths:
            found = peak_memory(PEERS[name], "causal_block", True, 1, length=length)
            megabytes = found["megabytes"]
            if name == "inductor":
                inductor[length] = megabytes
            row = {
                "peer": name,
                "length": length,
                "peak MB": round(megabytes),
                "kB a token": round(1e3 * megabytes / length),
                "equals eager": found["matches"],
            }
            if inductor.get(length):
                row["share of Inductor's"] = f"{megabytes / inductor[length]:.2f}"
            rows.append(row)
            print(row, flush=True)
    print(f"\n{markdown(rows)}")


if __name__ == "__main__":
    main()
