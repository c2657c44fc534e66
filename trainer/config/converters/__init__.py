"""Reads the config files of trlX, AReaL and RAGEN."""
