#!/usr/bin/env python3
"""The same as `aliasfree avg-spectra`."""

from aliasfree_cli.avg_spectra import main

if __name__ == "__main__":
    main()
