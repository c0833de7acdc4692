"""Measurements of Turret. Run one with `python -m benchmarks.NAME`; each explains itself with `--help`.

compare     speed, memory and start-up beside a plain loop, DDP, ZeRO, FSDP2, Lightning and Accelerate
chaos       a run that is killed and resized again and again, against one that is left alone
long_run    time per step, memory and the cost of a resume over 100,000 steps
strategies  what `ShardedOptimizer` and `Async` buy
growth      time and memory at ten times the size
"""
