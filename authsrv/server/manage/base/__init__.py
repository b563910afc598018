"""What every managed kind is built from: its declaration, inputs, listing, and the running of its actions."""
