"""Beta and Gamma populations: closed forms."""
