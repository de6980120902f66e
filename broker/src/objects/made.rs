//! The objects that the broker makes or changes by itself, and the checks that need an attribute's name.

use super::{Attributes, Kind, Object, Value};
use crate::ids::ObjectId;

impl Object {
    pub fn queue_from_model(id: ObjectId, name: String, model: &Self, is_temporary: bool) -> Self {
        let mut attributes = Attributes::defaults(Kind::LocalQueue);
        attributes.adopt(Kind::LocalQueue, &model.attributes);
        attributes.set_text("DEFTYPE", if is_temporary { "TEMPDYN" } else { "PERMDYN" });
        Self::new(id, Kind::LocalQueue, name, attributes)
    }

    /// A queue that takes the messages of one whose definition a damaged log has lost.
    pub fn recovery_queue(id: ObjectId, name: String) -> Self {
        let mut attributes = Attributes::defaults(Kind::LocalQueue);
        attributes.set("MAXDEPTH", Value::Number(999_999_999));
        Self::new(id, Kind::LocalQueue, name, attributes)
    }

    pub fn client_subscription(
        id: ObjectId,
        name: String,
        filter: &str,
        user: &str,
        is_durable: bool,
    ) -> Self {
        let mut attributes = Attributes::defaults(Kind::Subscription);
        attributes.set_text("TOPICSTR", filter);
        attributes.set_text("DESTCLAS", "MANAGED");
        attributes.set_text("SUBUSER", user);
        attributes.set_text("SUBTYPE", "API");
        attributes.set_text("DURABLE", if is_durable { "YES" } else { "NO" });
        Self::new(id, Kind::Subscription, name, attributes)
    }

    fn changed(&self, change: impl FnOnce(&mut Attributes)) -> Self {
        let mut attributes = self.attributes.clone();
        change(&mut attributes);
        self.with_attributes(attributes)
    }

    /// For a client's subscription. An empty text sets nothing.
    pub fn with_subscriber_options(
        &self,
        selector: &str,
        is_shared: bool,
        excluded_client: &str,
    ) -> Self {
        self.changed(|attributes| {
            attributes.set_text("SELECTOR", selector);
            attributes.set_text("SHARED", if is_shared { "YES" } else { "NO" });
            attributes.set_text("NOLOCAL", excluded_client);
        })
    }

    pub fn with_filter(&self, filter: &str) -> Self {
        self.changed(|attributes| attributes.set_text("FILTER", filter))
    }

    pub fn with_managed_queue(&self, queue: &str) -> Self {
        self.changed(|attributes| {
            attributes.set_text("DEST", queue);
            attributes.set_text("DESTQMGR", "");
        })
    }

    pub fn with_trigger_off(&self) -> Self {
        self.changed(|attributes| attributes.set("TRIGGER", Value::Flag(false)))
    }

    /// With the time of this change, and of its creation if it is new.
    pub fn dated(&self, wall: u64, is_new: bool) -> Attributes {
        let mut attributes = self.attributes.clone();
        if self.kind.attribute("ALTDATE").is_some() {
            attributes.set_date_and_time(["ALTDATE", "ALTTIME"], Some(wall));
            if is_new {
                attributes.set_date_and_time(["CRDATE", "CRTIME"], Some(wall));
            }
        }
        attributes
    }

    pub fn with_rights_enforced(&self) -> Self {
        self.changed(|attributes| attributes.set_text("AUTHRECS", "ENFORCED"))
    }

    /// Of a topic: the first attribute that it leaves to its parent.
    pub fn first_inherited(&self) -> Option<&'static str> {
        // A CAPEXPRY that nobody sets is no limit.
        self.attributes
            .names()
            .find(|name| *name != "CAPEXPRY" && self.inherits(name))
    }

    pub fn inherits(&self, name: &str) -> bool {
        match name {
            "MDURMDL" | "MNDURMDL" => self.attributes.text(name).is_empty(),
            "DEDUPINT" => self.attributes.number(name) == 0,
            _ => self.attributes.text(name) == "ASPARENT",
        }
    }
}
