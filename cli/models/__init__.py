"""From the MODEL that the user named to a target, a forecast of its needs, and a bundle."""
