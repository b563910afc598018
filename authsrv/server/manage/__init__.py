"""What an operator does. Each kind of thing has one file, which `kinds` lists; `base` is what they are built from."""
