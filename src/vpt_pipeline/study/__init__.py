"""The replication study: its design, plan, cost estimate, stored results and report.

An exhibit is one table or figure. An arm is one configuration in an exhibit. A cell is one run of an arm, on one
dataset with one seed.
"""
