"""The radio links: resource grid, signaling, AirComp, digital uplinks and the backhaul."""
