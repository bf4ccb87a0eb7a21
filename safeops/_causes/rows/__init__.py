"""Name the dataset row behind a fault.

While nothing is wrong, `loading` notes which indices each batch came from. After a fault, `blame` picks the batches
that may have been in use, and `proof` loads them again: first whole, to find the field that holds the offender, and
then row by row, to see whose it is.
"""
