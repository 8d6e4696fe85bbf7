// Operates the report as a user would, and appends the state after each step to the page as JSON.
(async () => {
  const errors = [];
  addEventListener("error", (event) => errors.push(event.message));
  addEventListener("unhandledrejection", (event) => errors.push(String(event.reason)));
  const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
  while (!document.body.dataset.ready && !errors.length) await sleep(50);

  const getModel = (name) => Bokeh.documents[0].get_model_by_name(name);
  const listLabels = (elements) => [...elements].map((element) => Number(element.dataset.label)).sort((a, b) => a - b);
  const states = {};
  async function recordStep(name, performAction) {
    performAction();
    await sleep(100);
    const { data, selected } = getModel("markers");
    const ranks = new Set([...selected.indices].map((index) => data.rank[index]));
    const openPanels = [...document.querySelectorAll("[data-rank][open]")];
    states[name] = {
      openLabels: listLabels(openPanels.filter((panel) => panel.checkVisibility())),
      highlightedLabels: listLabels([...ranks].map((rank) => document.querySelector(`[data-rank="${rank}"]`))),
      annotations: [...getModel("annotations").data.text],
    };
  }

  const group = document.querySelector(".group");
  try {
    await recordStep("initial", () => {});
    await recordStep("groupOpened", () => group.querySelector("summary").click());
    await recordStep("panelOpened", () => group.querySelector("[data-rank] > summary").click());
    await recordStep("panelClosed", () => group.querySelector("[data-rank] > summary").click());
    await recordStep("changeClicked", () => document.querySelector("#changes button").click());
    await recordStep("markerSelected", () => {
      getModel("markers").selected.indices = [getModel("markers").data.rank.length - 1];
    });
  } catch (error) {
    errors.push(String(error));
  }
  const result = {
    errors,
    states,
    groupLabels: listLabels(group.querySelectorAll("[data-rank]")),
    overflowWidth: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    injectedElementCount: document.querySelectorAll("#clusters img, #changes img").length,
  };
  const output = document.body.appendChild(document.createElement("output"));
  output.textContent = JSON.stringify(result);
})();
