"""One file for each feature of the guard. `base.py` says what a step can do, and `../pipeline.py` lists them."""
