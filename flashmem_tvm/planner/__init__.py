"""Planning the overlap of reads, uploads and launches; see docs/planning.md.

`costs` turns a device's profile into times for one run of a package. `greedy` and `solver` choose
a plan, which `simulate` judges and `check` verifies. Only `adapt` and `rewrite`, which change
kernels, import TVM.
"""
