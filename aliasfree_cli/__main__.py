"""`python -m aliasfree_cli` is the `aliasfree` command."""

from aliasfree_cli import main

if __name__ == "__main__":
    main(prog_name="aliasfree")
