from meterbook.metering.aggregations.base import CarriedLevel


class TimeWeighted(CarriedLevel):
    description = "the area under the last reported level, over the whole period's length"
    event_replaces_level = True

    def level_sql(self, value: str, so_far: str) -> str:
        # The greatest of several reports at one instant, so that their order does not matter.
        return f"max({value})"
