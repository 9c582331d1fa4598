"""`screen_pairs`: tests every pair of features.

`planes` holds the columns as bits, `bound` counts the pairs' tables and rules most of them out,
`loglinear` tests the rest, and `search` takes those steps over the blocks of X.
"""
