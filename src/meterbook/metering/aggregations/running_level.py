from meterbook.metering.aggregations.base import CarriedLevel


class RunningLevel(CarriedLevel):
    description = "the area under the total of all values so far, over the whole period's length"
    event_replaces_level = False
    takes_negatives = True

    def level_sql(self, value: str, so_far: str) -> str:
        return f"sum(sum({value})) OVER {so_far}"
