#!/usr/bin/env python3
"""The same as `aliasfree train`."""

from aliasfree_cli.train import main

if __name__ == "__main__":
    main()
