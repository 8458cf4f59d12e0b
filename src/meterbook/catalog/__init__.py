"""The terms of business: meters, plans, policy, customers and subscriptions."""
