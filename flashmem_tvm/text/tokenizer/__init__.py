"""Turns a tokenizer into the table that the text library uses in place."""
