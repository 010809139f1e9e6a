from itertools import combinations, pairwise
from random import Random

from straywatch.graph.behaviour import START, BehaviourGraph
from straywatch.server.console.layout import MAX_EDGES, MAX_NODES, draw


def large_graph():
    graph, random = BehaviourGraph(), Random(1)
    for _ in range(1000):
        path = [START, *(f"tool:t{int(random.paretovariate(0.4)) % 500}" for _ in range(6))]
        for previous, label in pairwise(path):
            graph.walk(previous, label)
        graph.learn(path)
    graph.walk("tool:t400", 'tool:wipe"]; <b>')
    return graph.as_json()


def test_a_large_graph_is_cut_down_but_keeps_what_is_new():
    drawing = draw(graph := large_graph())
    assert len(drawing.boxes) == MAX_NODES < len(drawing.nodes)
    assert len(drawing.curves) <= MAX_EDGES < drawing.edge_count == len(graph["edges"])
    assert {START, "tool:t1", 'tool:wipe"]; <b>'} <= {box.id for box in drawing.boxes}


def test_boxes_do_not_overlap_and_each_arrow_ends_at_its_box():
    drawing = draw(large_graph())
    for a, b in combinations(drawing.boxes, 2):
        assert any(abs(a.centre[axis] - b.centre[axis]) >= (a.size[axis] + b.size[axis]) / 2 for axis in (0, 1))
    boxes = {box.id: box for box in drawing.boxes}
    for curve in drawing.curves:
        box, tip = boxes[curve.edge["to"]], curve.points[-1]
        assert all(abs(tip[axis] - box.centre[axis]) <= box.size[axis] / 2 + 4 for axis in (0, 1))


def test_a_focus_shows_only_its_own_edges():
    curves = draw(large_graph(), "tool:t7").curves
    assert curves
    assert all("tool:t7" in (curve.edge["from"], curve.edge["to"]) for curve in curves)
