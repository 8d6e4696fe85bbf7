// Synchronizes the map with the list of cluster panels. A cluster's rank is its index by descending weight.
(async () => {
  const item = JSON.parse(document.getElementById("map-item").textContent);
  const views = await Bokeh.embed.embed_item(item, "map");
  const getModel = (name) => Bokeh.documents[0].get_model_by_name(name);
  const [chart, markers, annotations] = ["map", "markers", "annotations"].map(getModel);
  const panelList = document.getElementById("clusters");
  const panels = [...panelList.querySelectorAll("[data-rank]")].sort((a, b) => a.dataset.rank - b.dataset.rank);
  const groups = [...panelList.querySelectorAll(".group")];
  const listRanks = (element, selector = "[data-rank]") =>
    [...element.querySelectorAll(selector)].map((panel) => Number(panel.dataset.rank)).sort((a, b) => a - b);
  const changedRanks = listRanks(panelList, "[data-changed]");
  const { x, y, rank: markerRanks, annotation: markerTexts } = markers.data;
  const centerOffset = markerRanks.length - panels.length;
  const canvasContext = document.createElement("canvas").getContext("2d");
  canvasContext.font = "12px helvetica";
  const measureText = (text) => ({ text, halfWidth: (canvasContext.measureText(text).width + 8) / 2 });
  const fullTexts = markerTexts.slice(centerOffset).map(measureText);
  const labelTexts = panels.map((panel) => measureText(panel.dataset.label));
  const hasManyClusters = panels.length > 150;
  let selectedRank = -1;
  let highlightedRanks = [];
  let isUpdatingSelection = false;

  // Annotate the visible clusters by priority and skip overlapping annotations, so zooming in shows more.
  // If the full text of a cluster overlaps another annotation, try its label alone.
  function updateAnnotations() {
    const { x_scale, y_scale, bbox } = views.get_one(chart).frame;
    const ranks = new Set([...highlightedRanks, ...changedRanks, ...panels.keys()]);
    const margin = hasManyClusters ? 10 : 0;
    const visible = new Map();
    for (const texts of hasManyClusters ? [fullTexts] : [fullTexts, labelTexts]) {
      for (const rank of ranks) {
        const { halfWidth, text } = texts[rank];
        const [centerX, screenY] = [x_scale.compute(x[centerOffset + rank]), y_scale.compute(y[centerOffset + rank])];
        const isInFrame = bbox.contains(centerX, screenY);
        const screenX = Math.min(Math.max(centerX, bbox.left + halfWidth), bbox.right - halfWidth);
        const annotation = { x: x_scale.invert(screenX), y: y[centerOffset + rank], halfWidth, text };
        const overlapsAnnotation = (other) =>
          Math.abs(other.screenX - screenX) < other.halfWidth + halfWidth + margin &&
          Math.abs(other.screenY - screenY) < 16 + margin;
        if (isInFrame && !visible.has(rank) && ![...visible.values()].some(overlapsAnnotation)) {
          visible.set(rank, { ...annotation, screenX, screenY });
        }
      }
    }
    const getColumn = (name) => [...visible.values()].map((annotation) => annotation[name]);
    annotations.data = { x: getColumn("x"), y: getColumn("y"), text: getColumn("text") };
  }

  function highlightClusters(ranks) {
    highlightedRanks = ranks;
    const rankSet = new Set(ranks);
    isUpdatingSelection = true;
    markers.selected.indices = [...markerRanks.keys()].filter((index) => rankSet.has(markerRanks[index]));
    isUpdatingSelection = false;
    updateAnnotations();
  }

  // Without a selected cluster, highlight the innermost open group around `element`, if there is one.
  function selectCluster(rank, element) {
    selectedRank = rank;
    panels.forEach((panel, index) => (panel.open = index === selectedRank));
    const group = element?.closest(".group[open]");
    highlightClusters(rank >= 0 ? [rank] : group ? listRanks(group) : []);
  }

  function scrollToCluster(rank) {
    selectCluster(rank);
    if (rank < 0) return;
    groups.forEach((group) => (group.open = group.contains(panels[rank])));
    panelList.scrollTop = panels[rank].offsetTop;
  }

  document.addEventListener("click", (event) => {
    const { target } = event;
    const group = target.closest(".group > summary")?.parentElement;
    if (group) {
      event.preventDefault(); // A toggle event would not distinguish a click from `scrollToCluster`.
      group.open = !group.open;
      selectCluster(-1, group);
    } else if (target.matches("button")) {
      scrollToCluster(panels.findIndex((panel) => panel.dataset.label === target.textContent));
      panelList.scrollIntoView({ block: "nearest" });
    }
  });
  markers.selected.properties.indices.change.connect(() => {
    if (!isUpdatingSelection) scrollToCluster(markerRanks[markers.selected.indices.at(-1)] ?? -1);
  });
  panels.forEach((panel, rank) =>
    panel.addEventListener("toggle", () => {
      if (panel.open !== (rank === selectedRank)) selectCluster(panel.open ? rank : -1, panel);
    }),
  );

  function applyTheme() {
    const { color, backgroundColor } = getComputedStyle(document.body);
    getModel("annotation_renderer").glyph.setv({ text_color: color, background_fill_color: backgroundColor });
    getModel("ring_renderer").glyph.line_color = color;
    for (const axis of [...chart.below, ...chart.left]) {
      for (const name of ["axis_label_text", "major_label_text", "axis_line", "major_tick_line"]) {
        axis[`${name}_color`] = color;
      }
    }
  }

  let animationFrameId;
  const { x_range, y_range, properties } = chart;
  for (const signal of [x_range.change, y_range.change, properties.inner_width.change]) {
    signal.connect(() => {
      cancelAnimationFrame(animationFrameId);
      animationFrameId = requestAnimationFrame(updateAnnotations);
    });
  }
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", applyTheme);
  applyTheme();
  updateAnnotations();
  document.body.dataset.ready = "true";
})();
