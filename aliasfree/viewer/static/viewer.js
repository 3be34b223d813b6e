// The page keeps one request in flight. When it completes, only the latest state of the controls is requested.

const importModule = (name) => import(`./${name}.js${location.search}`); // Every request needs the token.
const [
  { ConnectionError, downloadResponse, requestJson, requestSources },
  { createPoseRequest, getPose, loadState, resetView, saveState, scheduleSave, setPose, state },
  { findInputError, readControl, showControls, showModelControls },
  { createCharts, formatKimg },
  { showKeyframes },
] = await Promise.all(["connection", "state", "controls", "curves", "keyframes"].map(importModule));

const POLL_INTERVAL_MS = 3000;
const DETAILS_INTERVAL_MS = 400; // The update interval of the side panels while the controls keep changing.
const SEEDS_PER_DRAG = 2; // The seeds traversed by a drag across the whole image.
const MAX_KEYFRAMES = 100;

const getElement = (id) => document.getElementById(id);
const models = new Map(); // By source and snapshot.
const errors = { connection: null, input: null, action: null, render: null }; // The first is shown.
let [sources, model, displayedFrame, renderedSnapshots] = [[]];
let [isStale, isBusy, detailsUpdateTime, thumbnailCount] = [false, false, 0, 0];

function setError(kind, error) {
  errors[error instanceof ConnectionError ? "connection" : kind] = error;
  const shown = Object.values(errors).find(Boolean);
  Object.assign(getElement("error-message"), { hidden: !shown, textContent: shown?.message ?? "" });
}

// The selected source's own snapshot, or another's that is nearest to it in age.
function findSnapshot(index) {
  const { snapshots } = sources[index];
  const selected = sources[state.source].snapshots.find(({ name }) => name === state.snapshot);
  if (!selected || index === state.source) return selected ?? snapshots.at(-1);
  const getDistance = ({ kimg }) => Math.abs(kimg - selected.kimg);
  return snapshots.toSorted((first, second) => getDistance(first) - getDistance(second))[0];
}

const listSnapshotNames = () => JSON.stringify(sources.map((_, index) => findSnapshot(index)?.name));

async function loadModel(source, snapshot) {
  const key = `${source}/${snapshot}`;
  if (!models.has(key)) models.set(key, await requestJson("model", { source, snapshot }));
  return models.get(key);
}

function createRequest(source, snapshot, info, pose = getPose()) {
  const isBlended = source === state.source && state.blendSource !== source && sources[state.blendSource];
  const other = isBlended && findSnapshot(state.blendSource);
  return {
    source,
    snapshot,
    ...createPoseRequest(pose, info),
    blend: other ? { source: state.blendSource, snapshot: other.name, weight: state.blendWeight, depth: state.blendDepth || null } : null,
    canvas: info.has_canvas ? [state.width, state.height] : [1, 1],
    layer: Object.hasOwn(info.layers, state.layer) ? state.layer : null,
    channel: state.channel,
  };
}

// Call this after each change of the state.
function updatePage({ isMoving = false, replacesInvalid = false } = {}) {
  (isMoving ? scheduleSave : saveState)();
  showControls(state, model, replacesInvalid);
  setError("input", findInputError());
  setError("action", null);
  refreshPanels();
}

async function refreshPanels() {
  isStale = true;
  if (isBusy || !sources.length) return;
  isBusy = document.body.ariaBusy = true;
  while (isStale) {
    isStale = false;
    renderedSnapshots = listSnapshotNames();
    try {
      await showFrames();
      setError("render", null);
    } catch (error) {
      setError("render", error);
    }
  }
  isBusy = document.body.ariaBusy = false;
}

// The selected source comes first, as the panels describe it.
async function showFrames() {
  const [selected, snapshot] = [state.source, findSnapshot(state.source)?.name];
  let request;
  if (snapshot) {
    model = await loadModel(selected, snapshot);
    showModelControls(model, sources, state);
    showControls(state, model);
    request = createRequest(selected, snapshot, model);
    showSelectedFrame(request, await showFrame(request));
  }
  for (const source of sources.keys()) {
    const name = source !== selected && findSnapshot(source)?.name;
    if (name) await showFrame(createRequest(source, name, await loadModel(source, name)));
  }
  if (request && (!isStale || performance.now() - detailsUpdateTime > DETAILS_INTERVAL_MS)) await showDetails(request);
}

async function showFrame(request) {
  const frame = await requestJson("frame", request);
  const image = getElement("images").children[request.source].querySelector("img");
  Object.assign(image, { src: frame.image, hidden: false }).classList.toggle("large", Math.max(...frame.size) > 256);
  return frame;
}

function showSelectedFrame(request, frame) {
  const isCached = frame.seconds < 0.001;
  displayedFrame = { request, stem: frame.stem, seconds: isCached ? displayedFrame?.seconds : frame.seconds };
  Object.assign(getElement("save-image"), { href: frame.image, download: `${frame.stem}.png` });
  getElement("command").textContent = frame.command;
  const time = displayedFrame.seconds ? ` · ${Math.round(displayedFrame.seconds * 1000)} ms` : "";
  getElement("model-info").textContent = `${model.model} · ${frame.size[1]}×${frame.size[0]}${time}`;
  showKeyframes(state.keyframes, keyframeActions);
}

async function showDetails(request) {
  const isTransformed = Object.values(request.transform).some(Boolean);
  const error = isTransformed ? await requestJson("error", request) : null;
  getElement("error-image").hidden = !isTransformed;
  if (isTransformed) getElement("error-image").src = error.image;
  getElement("psnr").textContent = error?.psnr == null ? "" : `${error.psnr.toFixed(1)} dB`;
  getElement("error-note").textContent = isTransformed
    ? "The image of the transformed input minus the transformed image, times 10. Gray is zero."
    : "Translate or rotate the image to see its error.";
  if (request.layer) {
    const { maps, spectrum, channels } = await requestJson("layer", request);
    [getElement("maps").src, getElement("spectrum").src] = [maps, spectrum];
    const createNumber = (channel) => Object.assign(document.createElement("span"), { textContent: channel });
    getElement("map-numbers").replaceChildren(...channels.map(createNumber));
  }
  getElement("layer-panel").hidden = !request.layer;
  detailsUpdateTime = performance.now();
}

function createSourceFigure(index) {
  const [figure, caption, image, button] = ["figure", "figcaption", "img", "button"].map((tag) => document.createElement(tag));
  Object.assign(image, { alt: "The generated image", draggable: false, hidden: true });
  Object.assign(button, { className: `series-${index}`, onclick: () => selectSource(index) });
  caption.append(button);
  figure.append(image, caption);
  return figure;
}

function showSources() {
  if (!sources[state.source]) state.source = 0;
  const [source, snapshot, container] = [sources[state.source], findSnapshot(state.source), getElement("images")];
  if (container.children.length !== sources.length) container.replaceChildren(...sources.map((_, index) => createSourceFigure(index)));
  container.querySelectorAll("button").forEach((button, index) => {
    const current = findSnapshot(index);
    const age = !current ? "waiting for the first snapshot · " : current.kimg === null ? "" : `${formatKimg(current.kimg)} · `;
    Object.assign(button, { textContent: age + sources[index].name, ariaPressed: index === state.source });
    button.hidden = sources.length === 1 && Boolean(current);
  });
  document.title = getElement("name").textContent = source.name;
  getElement("run").hidden = !(source.is_run && snapshot);
  getElement("snapshot").max = Math.max(source.snapshots.length - 1, 0);
  getElement("snapshot").value = source.snapshots.indexOf(snapshot);
  getElement("snapshot-value").value = formatKimg(snapshot?.kimg ?? 0);
  getElement("follow").checked = snapshot?.name !== state.snapshot;
  getElement("curves").replaceChildren(...createCharts(sources.map(({ curves }) => curves), snapshot?.kimg ?? 0, state.source));
}

function selectSource(index) {
  const snapshot = state.snapshot && findSnapshot(index)?.name;
  Object.assign(state, { source: index, snapshot: snapshot ?? "", blendSource: -1 });
  showSources();
  updatePage();
}

async function pollSources() {
  try {
    sources = await requestSources();
    const wasDisconnected = errors.connection;
    if (wasDisconnected) models.clear(); // Another server may have other models.
    setError("connection", null);
    showSources();
    if (wasDisconnected || listSnapshotNames() !== renderedSnapshots) refreshPanels();
  } catch (error) {
    setError("connection", error);
  }
  setTimeout(pollSources, POLL_INTERVAL_MS);
}

function moveLatent(x, y) {
  [state.x, state.y] = [state.x + x, state.y + y].map((value) => Number(value.toFixed(4)));
  updatePage({ isMoving: true });
}

// A click handler that reports its failure, and that waits for the first image.
const createAction = (action) => async () => {
  setError("action", null);
  try {
    if (displayedFrame) await action(displayedFrame);
  } catch (error) {
    setError("action", error);
  }
};

const keyframeActions = {
  async render(pose) {
    const request = { ...displayedFrame.request, ...createPoseRequest(pose, model), canvas: [1, 1] };
    return (await requestJson("frame", request, `-${thumbnailCount++}`)).image;
  },
  select(pose) {
    setPose(pose);
    updatePage({ replacesInvalid: true });
  },
  remove(index) {
    state.keyframes.splice(index, 1);
    updatePage();
  },
};

getElement("controls").onsubmit = (event) => event.preventDefault();
document.oninput = ({ target }) => {
  if (target.id === "snapshot" || target.id === "follow") {
    const [{ snapshots }, index] = [sources[state.source], Number(getElement("snapshot").value)];
    const isFollowing = target.id === "follow" ? target.checked : index === snapshots.length - 1;
    state.snapshot = isFollowing ? "" : snapshots[index].name;
    showSources();
  }
  readControl(target, state);
  updatePage({ isMoving: target.type === "range" });
};
document.onchange = document.onpointerup = document.onkeyup = saveState;
getElement("styles").onclick = ({ target }) => {
  if (!target.matches("button")) return;
  const styles = new Set(state.mixedStyles).symmetricDifference(new Set([Number(target.value)]));
  state.mixedStyles = [...styles].toSorted((first, second) => first - second);
  updatePage();
};
getElement("random").onclick = () => {
  Object.assign(state, { seed: Math.floor(Math.random() * 100000), x: 0, y: 0 });
  updatePage({ replacesInvalid: true });
};
getElement("reset-view").onclick = () => {
  resetView();
  updatePage({ replacesInvalid: true });
};

getElement("images").onpointerdown = ({ pointerId, button, target }) => {
  if (button === 0 && target.matches("img")) target.setPointerCapture(pointerId);
};
getElement("images").onpointermove = ({ pointerId, movementX, movementY, target }) => {
  const scale = SEEDS_PER_DRAG / Math.min(target.clientWidth, target.clientHeight);
  if (target.hasPointerCapture(pointerId)) moveLatent(movementX * scale, movementY * scale);
};
getElement("images").onkeydown = (event) => {
  const step = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
  if (!step) return;
  event.preventDefault();
  moveLatent(step[0] / 16, step[1] / 16);
};

getElement("save-latent").onclick = createAction(({ request, stem }) => downloadResponse("latent", request, `${stem}.npz`));
getElement("copy").onclick = createAction(async () => {
  await navigator.clipboard.writeText(getElement("command").textContent).catch(() => {
    throw new Error("The browser refused to copy. Select the command below, and copy it.");
  });
  getElement("copy").textContent = "Copied";
  setTimeout(() => (getElement("copy").textContent = "Copy command"), 1200);
});
getElement("add-keyframe").onclick = createAction(() => {
  if (state.keyframes.length >= MAX_KEYFRAMES) throw new Error(`There are ${MAX_KEYFRAMES} keyframes, which is the limit.`);
  state.keyframes.push(getPose());
  updatePage();
});
getElement("export").onclick = createAction(async ({ request }) => {
  const keyframes = state.keyframes.map((pose) => createPoseRequest(pose, model));
  Object.assign(getElement("export"), { disabled: true, textContent: "Exporting…" });
  try {
    await downloadResponse("video", { ...request, keyframes, keyframe_seconds: state.seconds }, "keyframes.mp4");
  } finally {
    Object.assign(getElement("export"), { disabled: false, textContent: "Export video" });
  }
});
onhashchange = () => {
  loadState();
  if (sources.length) showSources();
  updatePage({ replacesInvalid: true });
};

loadState();
showControls(state, model, true);
pollSources();
