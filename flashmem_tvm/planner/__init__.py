"""Planning the overlap of reads, uploads and launches; see docs/planning.md.

`measure` makes a `profile` of a device. With `capacity`, `costs` turns it into times for one
package. `greedy` and `solver` choose a plan, which `simulate` judges and `check` verifies.
Only `adapt` and `rewrite`, which change kernels, import TVM.
"""
