"""Marking and scanning many files on Ray Data, and the ledger of what was marked."""
