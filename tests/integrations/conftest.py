from stripe_shop import stripe_fixture  # noqa: F401
