"""Test problems whose true law is known."""
