"""The record of every marking, which leads from an ID to its original."""
