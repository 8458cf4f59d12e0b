"""The retention period: old events leave the database, unless billing still needs them."""
