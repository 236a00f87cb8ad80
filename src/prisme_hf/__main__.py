"""`python -m prisme_hf`, which is what `accelerate launch -m prisme_hf` runs."""

from .cli import main

if __name__ == "__main__":
    main()
