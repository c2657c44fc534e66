"""Import of other trainers' logs and rollout dumps as runs.

`docs/importing.md` lists the formats.
"""
