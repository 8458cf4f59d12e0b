"""Changes to the catalog and to accounts, each checked against what has been invoiced."""
