#!/usr/bin/env python3
"""The same as `aliasfree dataset-tool`."""

from aliasfree_cli.dataset_tool import main

if __name__ == "__main__":
    main()
