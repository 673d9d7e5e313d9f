"""Product feeds: the layouts that shop systems export, and their conversion to product rows."""
