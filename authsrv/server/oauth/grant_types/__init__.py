"""One class for each grant type. `base` says what such a class provides, and `registry` lists them."""
