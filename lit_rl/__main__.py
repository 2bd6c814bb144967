"""`python -m lit_rl`, the same as `lit-rl`."""

from lit_rl.cli import main

if __name__ == "__main__":
    main()
