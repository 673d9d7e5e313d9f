from egmodel.classes import BACKGROUND_INDEX, CFPD_CLASSES
from egmodel.data.catalog_views import render_catalog_view
from egmodel.data.samples import Sample
from egmodel.data.synthetic import generate_sample


def render_view(name):
    sample = Sample.from_arrays("0", *generate_sample(0, (100, 150)))
    return render_catalog_view(sample, name, CFPD_CLASSES)


def test_half_body_views_contain_only_their_half():
    hair = CFPD_CLASSES.index("hair")
    shoe = CFPD_CLASSES.index("shoe")
    assert render_view("upper").class_areas.keys() & {hair, shoe} == {hair}
    assert render_view("lower").class_areas.keys() & {hair, shoe} == {shoe}


def test_garment_view_contains_one_garment_on_white():
    view = render_view("garment")
    assert list(view.class_areas) == [BACKGROUND_INDEX, CFPD_CLASSES.index("dress")]
    assert view.open_image().getpixel((0, 0)) == (255, 255, 255)
