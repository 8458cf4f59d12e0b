"""Stands in for the proxy's database of keys: the key sk-NAME belongs to the team NAME."""

from litellm.proxy._types import UserAPIKeyAuth


async def identify(request, api_key):
    team = api_key.removeprefix("sk-")
    return UserAPIKeyAuth(
        api_key=api_key,
        team_id=team,
        org_id=f"org-{team}",
        user_id=f"owner-{team}",
        metadata={"meterbook_customer": f"key-{team}"},
    )
