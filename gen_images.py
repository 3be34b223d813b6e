#!/usr/bin/env python3
"""The same as `aliasfree gen-images`."""

from aliasfree_cli.gen_images import main

if __name__ == "__main__":
    main()
