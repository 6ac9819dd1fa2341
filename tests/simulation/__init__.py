"""A pool in virtual time, in which one seed decides every ordering and every fault.

The decisions are the product's own: `sojourn.protocol`, `sojourn_migrator.lifecycle` and the balancer's `state/`. The
code here carries out their instructions on models of a disk, a keeper and a network.
"""
