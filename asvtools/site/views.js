// asv opens a graph with every environment and up to eight settings of each. This gives a link that
// chooses nothing the benchmark's usual view. It is loaded first, so it runs before asv's handler.
function chooseUsualView() {
  const view = usualViews[decodeURIComponent(location.hash.replace(/^#\/?/, ""))];
  if (view) history.replaceState(null, "", view);
}
addEventListener("hashchange", chooseUsualView);
chooseUsualView();
