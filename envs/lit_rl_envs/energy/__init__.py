"""A microgrid's day: generators, a battery, PV and a limited link to the grid."""
