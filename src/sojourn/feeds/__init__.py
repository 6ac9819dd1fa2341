"""The feeds that the balancer publishes for dashboards and monitoring systems. docs/feeds.md describes them."""
