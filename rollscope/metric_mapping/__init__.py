"""Mappings from other trainers' metric and setting names. It needs PyYAML, as those trainers do."""
