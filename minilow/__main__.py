"""`python -m minilow` is the `minilow` command."""

from minilow.cli import main

if __name__ == "__main__":
    main()
