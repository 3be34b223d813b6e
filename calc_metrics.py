#!/usr/bin/env python3
"""The same as `aliasfree calc-metrics`."""

from aliasfree_cli.calc_metrics import main

if __name__ == "__main__":
    main()
