"""What is sold and at what price: meters, plans, price models and policy."""
