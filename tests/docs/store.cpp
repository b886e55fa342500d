// The whole program that docs/install.md shows.
#include <install/a_first_service.inc>
