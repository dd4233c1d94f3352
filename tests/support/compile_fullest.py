"""Compiles Hopper's tiled kernel where it needs the most shared memory, and exits with 1 if that is too much.

python -m support.compile_fullest
"""

import sys

import turnout
from support.cases import FULLEST_CASES, Problem
from support.compile_survey import META
from support.compiler import GPUS, compile_for
from turnout.dryrun.meta import describe
from turnout.dryrun.variants import launches

H100, TOKENS = GPUS[90], (24, 400)  # narrow tiles, and wide ones


def main():
    fits = []
    for case in FULLEST_CASES:
        problem = Problem(case, META)
        call = describe(turnout.moe, *problem.args, **problem.options)
        for launch in (each for tokens in TOKENS for each in launches(call, H100, tokens) if "tiled" in each.name):
            needed = compile_for(launch, H100).metadata.shared
            fits.append(needed <= H100.shared_bytes)
            print(f"{'ok' if fits[-1] else 'FAULT'}: {case}, {needed} bytes")
    sys.exit(not all(fits))


if __name__ == "__main__":
    main()
