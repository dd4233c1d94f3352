"""Compiles Hopper's tiled kernel where it needs the most shared memory, and exits with 1 on a fault.

python -m support.compile_fullest
"""

import sys

import turnout
from support.cases import FULLEST_CASES, Problem
from support.compile_survey import META
from support.compiler import GPUS, faults
from turnout.dryrun.meta import describe
from turnout.dryrun.variants import launches

H100, TOKENS = GPUS[90], (24, 400)  # narrow tiles, and wide ones


def main():
    failed = False
    for case in FULLEST_CASES:
        problem = Problem(case, META)
        call = describe(turnout.moe, *problem.args, **problem.options)
        for launch in (each for tokens in TOKENS for each in launches(call, H100, tokens) if "tiled" in each.name):
            found = faults(launch, H100)
            failed |= bool(found)
            print(f"{'FAULT ' + '; '.join(found) if found else 'ok'}: {case}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
