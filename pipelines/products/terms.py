"""The built-in English terms of the category vocabulary.

Terms are separated by commas. A term also matches its regular plural, so a term that is listed in the
plural ("shorts", "flats") does not match its singular, which is usually an adjective.
"""

# The keys are class labels and label groups, separated by spaces.
CLOTHING_TERMS = {
    "t-shirt": "t shirt, tshirt, tee, tee shirt, polo, polo shirt, undershirt, henley, singlet, rash guard",
    "t-shirt blouse": """tank, tank top, cami, camisole, bra, bralette, bralet, bodysuit, bustier, corset,
        crop top, halter top, tube top, vest top, innerwear vest""",
    "blouse": "shirt, blouse, button down, button up, oxford shirt, choli",
    "top": "top, topwear, jersey, base layer, baselayer, longsleeve",
    "sweater": "sweater, jumper, pullover, knitwear, knits, turtleneck, roll neck, sweater vest",
    "sweater coat": """hoodie, hoody, sweatshirt, sweat shirt, cardigan, fleece, shrug, poncho, track top,
        half zip, quarter zip, full zip""",
    "top outerwear": "vest, overshirt, shacket, shirt jacket",
    "blazer": "blazer, sport coat, sports coat, suit jacket, waistcoat, waist coat, nehru jacket, bolero",
    "coat": """coat, overcoat, topcoat, raincoat, peacoat, trench, trenchcoat, parka, anorak, windbreaker,
        windcheater, puffer, bomber, gilet, cape, rain jacket, softshell""",
    "outerwear": "jacket, outerwear, outwear",
    "dress": """dress, gown, frock, sundress, shirtdress, minidress, nightdress, nightgown, nightie, nighty,
        kaftan, caftan, abaya, pinafore, chemise""",
    "dress blouse": "tunic, kurta, kurti, kameez",
    "dress coat": "robe, bathrobe, dressing gown, kimono",
    "dress top bottom": """jumpsuit, romper, playsuit, overalls, dungarees, onesie, pajamas, pyjamas,
        sleepwear, nightwear, loungewear, night suit, co ords, kurta set, saree, sari, lehenga""",
    "top outerwear bottom": "suit, tuxedo, tracksuit, track suit, sweatsuit, sweats",
    "bottom": "bottoms, bottomwear, pajama bottom, pyjama bottom",
    "jeans": "jeans, jean",
    "pants": """pant, trouser, chino, slacks, khakis, jogger, sweatpant, trackpant, cargos, culotte, palazzo,
        corduroys, salwar, patiala""",
    "jeans pants legging": "capri",
    "legging": "legging, jegging, tregging, churidar, yoga pant",
    "legging stocking": "tights",
    "shorts": "shorts, bermuda, boardshort, swim trunks, hot pants, hotpants, boxers",
    "skirt": "skirt, miniskirt, kilt, sarong",
    "skirt shorts": "skort",
    "shoe": """shoe, footwear, sneaker, trainers, boot, bootie, sandal, heels, high heel, stiletto, pumps,
        flats, ballet flat, ballerinas, loafer, moccasin, oxfords, brogue, mule, clog, slipper, slides,
        sliders, flip flop, flipflop, espadrille, wedges, plimsoll, cleats, wellies, wellingtons, slip ons,
        high top, hi top, low top, mary jane""",
    "socks": "sock, leg warmer",
    "stocking": "stocking, pantyhose, hold ups",
    "hosiery legging": "hosiery, legwear",
    "bag": """bag, handbag, backpack, back pack, rucksack, daypack, knapsack, tote, clutch, purse, satchel,
        duffel, duffle, holdall, briefcase, crossbody, pouch, wallet, wristlet, fanny pack, luggage,
        suitcase""",
    "belt": "belt",
    "hat": "hat, cap, beanie, beret, fedora, visor, snapback, headwear, trilby",
    "scarf": "scarf, scarves, stole, shawl, muffler, snood, pashmina, dupatta, bandana, neck warmer",
    "sunglass": "sunglass, sun glasses, eyewear, eyeglasses, spectacles, aviators",
}

NON_CLOTHING_TERMS = """watch, smartwatch, watch strap, jewelry, jewellery, ring, earring, necklace, pendant,
    bracelet, bangle, anklet, brooch, cufflink, keychain, key ring, keyring, perfume, fragrance, cologne,
    body mist, deodorant, cosmetic, makeup, make up, beauty, beauty accessory, skincare, skin care, haircare,
    hair care, personal care, lipstick, lip gloss, lip liner, lip care, lip balm, mascara, eyeliner, kajal,
    eyeshadow, eye cream, foundation, primer, concealer, highlighter, compact, moisturiser, moisturizer,
    cleanser, face wash, lotion, sunscreen, shampoo, soap, nail polish, nail essentials, nail care, ball,
    footballs, basketballs, racket, racquet, dumbbell, fitness equipment, yoga mat, bottle, mug, candle,
    book, toy, electronics, headphone, phone case, furniture, home decor, kitchenware, stationery, poster,
    sticker, umbrella, tent, sleeping bag, tea bag, bean bag, table top, shoe care, shoe polish, shoelace,
    shoe lace, hanger"""

# The model has no class for these, or they can be anything. They hide the parent segment of a path:
# "Shoes > Accessories" is unknown.
UNDECIDABLE_TERMS = """accessory, glove, mitten, tie, necktie, bow tie, suspenders, headband, underwear,
    innerwear, lingerie, briefs, panty, thong, swimwear, swimsuit, swim suit, bathing suit, bikini,
    bikini top, bikini bottoms, shapewear, costume, gift card, insole"""

# These contain a term, but name no product.
IGNORED_TERMS = """top rated, top seller, top selling, top pick, top brand, top deal, top trend, top 10,
    cap sleeve, boot cut, bell bottoms, ralph lauren polo, polo ralph lauren, polo assn, polo club,
    pepe jeans, look book, ring spun"""

# Path segments that can be an adjective of their parent, as in "Shoes > Dress" and "Dresses > Shirt".
ADJECTIVE_SEGMENTS = frozenset({"dress", "shirt", "t shirt", "sweater", "boot", "belt", "tank", "ball"})

# A path with one of these words is a promotion, which counts only if the product has no other category.
PROMOTION_WORDS = frozenset(
    {"promotion", "promotions", "sale", "clearance", "outlet", "collection", "collections", "new", "gifts"}
)

COLOR_TERMS = {
    "beige": "beige, cream, khaki, nude, sand, camel, ecru, oatmeal, stone, champagne, taupe, skin",
    "black": "black, onyx, ebony, noir",
    "blue": "blue, navy, indigo, cobalt, azure, turquoise, aqua, cyan, sapphire, teal",
    "brown": "brown, tan, chocolate, coffee, mocha, cognac, chestnut, espresso, bronze, copper",
    "gray": "gray, grey, charcoal, silver, graphite, slate, anthracite, steel, gunmetal, pewter",
    "green": "green, olive, lime, mint, emerald, sage, jade",
    "orange": "orange, rust, tangerine, apricot, terracotta",
    "pink": "pink, rose, blush, fuchsia, magenta, salmon, coral, peach",
    "purple": "purple, violet, lavender, lilac, plum, mauve, aubergine",
    "red": "red, maroon, burgundy, wine, crimson, scarlet, ruby, cherry, bordeaux",
    "white": "white, ivory, offwhite",
    "yellow": "yellow, mustard, gold, golden, lemon, ochre",
}


def split_terms(terms: str) -> list[str]:
    """Split a comma-separated list of this module into terms."""
    return [" ".join(term.split()) for term in terms.split(",")]
