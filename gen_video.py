#!/usr/bin/env python3
"""The same as `aliasfree gen-video`."""

from aliasfree_cli.gen_video import main

if __name__ == "__main__":
    main()
