"""`python -m ringflash`, and so `torchrun -m ringflash`."""

from ringflash.cli import main

if __name__ == "__main__":
    main()
